"""A QEMU guest with Debian's kernel and udev, whose drives can be plugged, pulled, failed and cut from power."""
