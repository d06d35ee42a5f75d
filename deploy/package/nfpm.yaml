# The deb and the rpm. `make package` fills build/package and sets the variables.
name: gpufence
version: ${VERSION}
version_schema: none
release: 1
arch: ${ARCH}
platform: linux
section: admin
maintainer: The gpufence authors
license: Apache-2.0
description: |-
  Share an NVIDIA GPU between containers, with limits that hold
  The package configures and starts nothing: run "gpufence install" for that.
# Only gpufence's own directories are trees. A tree makes the rpm own each directory in it.
contents:
  - {src: build/package/usr/bin/*, dst: /usr/bin/}
  - {src: build/package/usr/lib/gpufence, dst: /usr/lib/gpufence, type: tree}
  - {src: build/package/usr/share/doc/gpufence, dst: /usr/share/doc/gpufence, type: tree}
  - {src: build/package/usr/lib/systemd/system/*, dst: /usr/lib/systemd/system/}
  - {src: build/package/usr/share/bash-completion/completions/*, dst: /usr/share/bash-completion/completions/}
  - {src: build/package/usr/share/fish/vendor_completions.d/*, dst: /usr/share/fish/vendor_completions.d/}
  - {src: build/package/usr/share/zsh/site-functions/*, dst: /usr/share/zsh/vendor-completions/, packager: deb}
  - {src: build/package/usr/share/zsh/site-functions/*, dst: /usr/share/zsh/site-functions/, packager: rpm}
scripts:
  postinstall: deploy/package/postinstall.sh
  preremove: deploy/package/preremove.sh
overrides:
  deb:
    depends: ["libc6 (>= ${GLIBC})"]
  rpm:
    depends: ["glibc >= ${GLIBC}"]
