version: "2"
linters:
  enable:
    - errorlint
    - gocritic
    - misspell
    - modernize
    - nolintlint
    - revive
    - unconvert
    - unparam
  settings:
    errcheck:
      # Closing what was only read loses nothing, and neither does a message that nobody receives.
      exclude-functions:
        - (*os.File).Close
        - (*net.conn).Close
        - (*google.golang.org/grpc.ClientConn).Close
        - (*debug/elf.File).Close
        - golang.org/x/sys/unix.Close
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable:
    - gofumpt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/gpufence/gpufence
