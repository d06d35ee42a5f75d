// Command gpufence-hook fences containers from OCI hooks, with no daemon.
package main

import (
	"fmt"
	"os"

	"github.com/gpufence/gpufence/internal/version"
)

func main() {
	if len(os.Args) != 2 || os.Args[1] != "--version" {
		fmt.Fprintln(os.Stderr, "usage: gpufence-hook --version")
		os.Exit(2)
	}
	fmt.Println("gpufence-hook version", version.Version)
}
