package main

import (
	"context"
	"fmt"
	"os"

	"github.com/sirupsen/logrus"

	"github.com/gpufence/gpufence/internal/config"
)

func configureLogging(settings config.Config) error {
	logrus.SetLevel(settings.LogLevel)
	if settings.LogFormat == "json" {
		logrus.SetFormatter(&logrus.JSONFormatter{})
	} else {
		logrus.SetFormatter(&logrus.TextFormatter{FullTimestamp: true, DisableColors: true})
	}
	if settings.LogFile != "" {
		file, err := os.OpenFile(settings.LogFile, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o640)
		if err != nil {
			return fmt.Errorf("logFile: %w", err)
		}
		logrus.SetOutput(file)
	}
	return nil
}

// stubLogger demotes the NRI library's account of each connection attempt.
type stubLogger struct{}

func (stubLogger) Debugf(_ context.Context, format string, args ...any) {
	logrus.Tracef(format, args...)
}

func (stubLogger) Infof(_ context.Context, format string, args ...any) {
	logrus.Debugf(format, args...)
}

func (stubLogger) Warnf(_ context.Context, format string, args ...any) {
	logrus.Warnf(format, args...)
}

func (stubLogger) Errorf(_ context.Context, format string, args ...any) {
	logrus.Errorf(format, args...)
}
