"""`--runtime oci`, and exec through runc or crun, which the CRI runtime uses too."""
