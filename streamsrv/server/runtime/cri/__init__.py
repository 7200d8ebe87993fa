"""`--runtime cri`: the containers of containerd, CRI-O or any other CRI runtime."""
