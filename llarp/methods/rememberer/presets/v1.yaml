# The defaults, which were the preset cpu of the first release.
