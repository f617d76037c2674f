"""Finding blank disks by rule, and linking them into the folder of their class."""
