// Command gpufence-nri is the node daemon. As an NRI plugin it fences the containers that ask for it.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/containerd/nri/pkg/api"
	"github.com/urfave/cli/v3"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/version"
)

func main() {
	app := &cli.Command{
		Name:    "gpufence-nri",
		Usage:   "hold containerd's containers to their GPU memory limits",
		Version: version.Version,
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "config", TakesFile: true, Usage: "the configuration `FILE` (default: " + config.DefaultPath + ", if it exists)"},
			&cli.BoolFlag{Name: "check", Usage: "check the configuration, print the settings and exit"},
		},
		HideHelpCommand: true,
		Action:          run,
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := app.Run(ctx, os.Args)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "gpufence-nri:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, cmd *cli.Command) error {
	if cmd.Args().Present() {
		return fmt.Errorf("unexpected argument %q; name a configuration file with --config", cmd.Args().First())
	}
	if os.Getenv(api.PluginSocketEnvVar) != "" {
		return serveLaunched(ctx)
	}
	settings, err := config.Load(cmd.String("config"))
	if err != nil {
		return err
	}
	if cmd.Bool("check") {
		fmt.Printf("%+v\n", settings)
		return nil
	}
	return serveStandalone(ctx, settings)
}
