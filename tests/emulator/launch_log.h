#pragma once

namespace eaves::emulator {

/// Called from within a kernel. If EAVES_LAUNCH_LOG names a file, that gets the return addresses on the stack,
/// one of which lies in the `__global__` function. .ci/unlaunched.py reads them.
void log_launch();

}  // namespace eaves::emulator
