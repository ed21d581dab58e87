"""Operations over arrays that are sharded across the ranks of a `torch.distributed` process group."""
