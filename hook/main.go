// Command gpufence-hook fences containers from OCI hooks, with no daemon.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/ocihook"
	"github.com/gpufence/gpufence/internal/version"
)

// patience lets NVML start a machine's GPUs from cold.
const patience = time.Minute

const usage = `Container runtimes run this program, with a spec or a state on standard input.

  gpufence-hook precreate [--config FILE]            podman: write the spec with its fence
  gpufence-hook created DIR                          createRuntime, added by precreate
  gpufence-hook cdi-admit [--config FILE] KEY=VALUE  createRuntime, added by a CDI device
  gpufence-hook poststop [--config FILE]             release the container
  gpufence-hook --version

The default FILE is ` + config.DefaultPath + `, if it exists.
`

func main() {
	syscall.Umask(0o022) // the runtime's could hide the fence from the container's users
	err := run(os.Args[1:])
	if errors.Is(err, flag.ErrHelp) {
		fmt.Print(usage)
	} else if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", ocihook.Name, err)
		os.Exit(1)
	}
}

func run(args []string) (err error) {
	hooks := ocihook.Hooks{Stderr: os.Stderr}
	if hooks.Program.Path, err = os.Executable(); err != nil {
		return err
	}
	flags := flag.NewFlagSet(ocihook.Name, flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	showVersion := flags.Bool("version", false, "")
	flags.Func("config", "", func(path string) (err error) {
		hooks.Program.Config, err = filepath.Abs(path)
		return err
	})
	err = flags.Parse(args)
	command := flags.Arg(0)
	if err == nil && command != "" {
		err = flags.Parse(flags.Args()[1:])
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	switch count := flags.NArg(); {
	case err != nil:
	case *showVersion:
		fmt.Println(ocihook.Name, "version", version.Version)
		return nil
	case command == ocihook.Precreate && count == 0:
		return hooks.Precreate(ctx, os.Stdin, os.Stdout)
	case command == ocihook.Created && count == 1:
		return hooks.Created(ctx, os.Stdin, flags.Arg(0))
	case command == ocihook.CDIAdmit && count == 1:
		return hooks.CDIAdmit(ctx, os.Stdin, flags.Arg(0))
	case command == ocihook.Poststop && count == 0:
		return hooks.Poststop(os.Stdin)
	default:
		err = fmt.Errorf("%q is no command", args)
	}
	return fmt.Errorf("%w; see %s --help", err, ocihook.Name)
}
