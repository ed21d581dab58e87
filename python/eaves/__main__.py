"""Prints what this build of eaves can do on this machine."""

from eaves import _native


def main() -> None:
    info = _native.system_info()
    architectures = info["cuda_architectures"]
    gpus = ", ".join(f"{index}: {name}" for index, name in enumerate(info["gpus"]))
    print(f"eaves {_native.version}")
    print("back ends:       " + (f"cpu, cuda (built for {architectures})" if architectures else "cpu"))
    print(f"instruction set: {info['instruction_set']}")
    print(f"threads:         {info['threads']}")
    print("GPUs:            " + (gpus or ("none found" if architectures else "none (built without CUDA)")))


if __name__ == "__main__":
    main()
