# gpufence-nri's settings, at their defaults. It reads /etc/gpufence/config.yaml, or the file named
# with --config. When containerd launches it as /opt/nri/plugins/90-gpufence, it reads
# /etc/nri/conf.d/90-gpufence.conf if that exists. An unknown key is an error, and an empty value
# keeps the default.

# Where each container's region files are kept. Use a tmpfs.
stateDir: /run/gpufence

# libgpufence.so. Empty: look beside the program, in ../lib/gpufence from there, then in
# /usr/local/lib/gpufence and /usr/lib/gpufence.
library: ""

# Where the copies of the library that containers mount are kept. It must not be mounted noexec.
libraryDir: /var/lib/gpufence

# libnvidia-ml.so.1. Empty: use the loader's search path.
nvmlLibrary: ""

# How the library gets into processes, unless injection.gpufence.io says otherwise:
#   file  mount /etc/ld.so.preload, which hides the image's own
#   env   put it first in LD_PRELOAD, which env -i, su and sudo drop
injection: file

# enforce, or audit: count and report, but refuse nothing, kill nothing and show the real card. This
# and managedMemory are fixed for a container when it is created.
mode: enforce

# cuMemAllocManaged: charge it in full to the current GPU, allow it uncharged, or deny it.
managedMemory: charge

# What the sweep does when NVML shows a container over its limit twice running: report, or kill its
# largest GPU processes until it fits.
overLimit: report

# How often the sweep compares NVML with the ledgers.
sweepInterval: 5s

# Where the host's cgroups are mounted.
cgroupRoot: /sys/fs/cgroup

# The runtime's NRI socket, and this plugin's place among the others (0 to 99). Plugins that give
# containers their GPUs must come earlier. A launched plugin ignores both.
nriSocket: /var/run/nri/nri.sock
nriIndex: 90

# debug, info, warn or error.
logLevel: info

# text or json.
logFormat: text

# Append the log to this file. Empty: standard error, which a launched plugin does not have.
logFile: ""
