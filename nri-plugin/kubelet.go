package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/sirupsen/logrus"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/deviceplugin"
	"github.com/gpufence/gpufence/internal/gpu"
	"github.com/gpufence/gpufence/internal/ocihook"
)

// startSelling runs the device plugin until stop. Its grants have the hook read configFile too.
func startSelling(ctx context.Context, configFile string, settings config.Config, node *gpu.Node) (stop func(), err error) {
	hook := ocihook.Program{Path: settings.HookPath}
	if hook.Path == "" {
		if hook.Path, err = besideUs(ocihook.Name); err != nil {
			return nil, err
		}
	}
	if configFile != "" {
		if hook.Config, err = filepath.Abs(configFile); err != nil {
			return nil, err
		}
	}
	seller, err := deviceplugin.New(settings, hook, node, logrus.StandardLogger())
	if err != nil {
		return nil, fmt.Errorf("devicePlugin: %w", err)
	}
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	go func() {
		seller.Run(ctx)
		close(done)
	}()
	return func() { cancel(); <-done }, nil
}

func besideUs(name string) (string, error) {
	self, err := os.Executable()
	return filepath.Join(filepath.Dir(self), name), err
}
