"""One file for each command. Each observes, classifies, and then prints or applies."""
