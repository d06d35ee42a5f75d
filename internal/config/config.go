// Package config reads gpufence's YAML configuration.
package config

import (
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
)

// Config is the operator's settings. configs/gpufence.yaml describes each.
type Config struct {
	StateDir      string
	Library       string
	LibraryDir    string
	NVMLLibrary   string
	Injection     request.Injection
	Mode          Mode
	ManagedMemory region.Managed
	OverLimit     Action
	SweepInterval time.Duration
	CgroupRoot    string
	NRISocket     string
	NRIIndex      string
	LogLevel      logrus.Level
	LogFormat     string
	LogFile       string

	ComputePolicy ComputePolicy
	Compat        []Compat

	Placement        Placement
	MemoryOvercommit float64
	GrantNamespaces  []string
	CDISpecDirs      []string
	MemoryWeightEnv  []string
	ComputeWeightEnv []string

	DevicePlugin bool
	ResourceName string
	KubeletDir   string
	HookPath     string

	MetricsAddress string // empty for none
}

// Mode says whether limits are enforced.
type Mode string

// Action is what the sweep does about a container that is over its limit.
type Action string

// ComputePolicy says whether a container may use more than its share of an idle GPU.
type ComputePolicy string

// Placement says which of the GPUs that fit is chosen.
type Placement string

// Compat is another tool whose way of asking for a limit is understood.
type Compat string

// The values of those.
const (
	Enforce Mode = "enforce"
	Audit   Mode = "audit"

	Report Action = "report"
	Kill   Action = "kill"

	Strict ComputePolicy = "strict"
	Lend   ComputePolicy = "lend"

	Pack   Placement = "pack"
	Spread Placement = "spread"

	HAMi Compat = "hami"
	KAI  Compat = "kai"
)

// Policy returns the settings that the library needs.
func (c *Config) Policy() region.Policy {
	return region.Policy{Audit: c.Mode == Audit, Managed: c.ManagedMemory, Lend: c.ComputePolicy == Lend}
}

// Set checks and stores one setting, as if it were in the file.
func (c *Config) Set(key, value string) error { return c.setters()[key](value) }

// Default returns the settings of an empty file.
func Default() Config {
	return Config{
		StateDir:      region.DefaultStateDir(),
		LibraryDir:    defaultLibraryDir(),
		Injection:     request.InjectFile,
		Mode:          Enforce,
		ManagedMemory: region.ManagedCharge,
		OverLimit:     Report,
		SweepInterval: 5 * time.Second,
		CgroupRoot:    "/sys/fs/cgroup",
		NRISocket:     "/var/run/nri/nri.sock",
		NRIIndex:      "90", // after plugins that add devices
		LogLevel:      logrus.InfoLevel,
		LogFormat:     "text",

		ComputePolicy:    Strict,
		Placement:        Pack,
		MemoryOvercommit: 1,
		CDISpecDirs:      []string{"/etc/cdi", "/var/run/cdi"},
		ResourceName:     "gpufence.io/millis",
		KubeletDir:       "/var/lib/kubelet",
		MetricsAddress:   "127.0.0.1:9412",
	}
}

// defaultLibraryDir avoids /dev/shm, which is often mounted noexec.
func defaultLibraryDir() string {
	if !region.IsRootless() {
		return "/var/lib/gpufence"
	}
	if state := region.DefaultStateDir(); !strings.HasPrefix(state, "/dev/shm/") {
		return filepath.Join(state, "lib")
	}
	return fmt.Sprintf("/var/tmp/gpufence-%d", region.UserID())
}

// setters maps each key to the function that checks and stores its value.
func (c *Config) setters() map[string]setter {
	envName := matching(`[A-Za-z_][A-Za-z0-9_]*`, "names of variables: letters, digits and _")
	return map[string]setter{
		"stateDir":         absolutePath(&c.StateDir),
		"library":          absolutePath(&c.Library),
		"libraryDir":       absolutePath(&c.LibraryDir),
		"nvmlLibrary":      absolutePath(&c.NVMLLibrary),
		"nriSocket":        absolutePath(&c.NRISocket),
		"logFile":          absolutePath(&c.LogFile),
		"logFormat":        oneOf(&c.LogFormat, "text", "json"),
		"cgroupRoot":       absolutePath(&c.CgroupRoot),
		"mode":             oneOf(&c.Mode, Enforce, Audit),
		"managedMemory":    oneOf(&c.ManagedMemory, region.ManagedCharge, region.ManagedAllow, region.ManagedDeny),
		"overLimit":        oneOf(&c.OverLimit, Report, Kill),
		"computePolicy":    oneOf(&c.ComputePolicy, Strict, Lend),
		"compat":           listOf(&c.Compat, func(item *Compat) setter { return oneOf(item, HAMi, KAI) }),
		"placement":        oneOf(&c.Placement, Pack, Spread),
		"grantNamespaces":  listOf(&c.GrantNamespaces, matching(`\*|[a-z0-9][-a-z0-9]*`, `names of namespaces, or "*" for all`)),
		"cdiSpecDirs":      listOf(&c.CDISpecDirs, absolutePath),
		"memoryWeightEnv":  listOf(&c.MemoryWeightEnv, envName),
		"computeWeightEnv": listOf(&c.ComputeWeightEnv, envName),
		"devicePlugin":     onOrOff(&c.DevicePlugin),
		"resourceName":     matching(`[a-z0-9][-a-z0-9.]*/[A-Za-z0-9][-A-Za-z0-9_.]*`, "a domain and a name, such as gpufence.io/millis")(&c.ResourceName),
		"kubeletDir":       absolutePath(&c.KubeletDir),
		"hookPath":         absolutePath(&c.HookPath),
		"metricsAddress":   listenAddress(&c.MetricsAddress),
		"memoryOvercommit": func(value string) (err error) {
			if c.MemoryOvercommit, err = strconv.ParseFloat(strings.TrimSpace(value), 64); err != nil || !(c.MemoryOvercommit >= 1 && c.MemoryOvercommit <= 100) {
				return errors.New("write a ratio from 1 to 100, such as 1.5")
			}
			return nil
		},
		"sweepInterval": func(value string) (err error) {
			if c.SweepInterval, err = time.ParseDuration(strings.TrimSpace(value)); err != nil || c.SweepInterval < 10*time.Millisecond {
				return errors.New("write a duration of 10ms or more, such as 5s")
			}
			return nil
		},
		"injection": func(value string) (err error) {
			c.Injection, err = request.ParseInjection(value)
			return err
		},
		"nriIndex": func(value string) error {
			if c.NRIIndex = fmt.Sprintf("%02s", value); len(c.NRIIndex) != 2 || strings.Trim(c.NRIIndex, "0123456789") != "" {
				return errors.New("write a number from 0 to 99")
			}
			return nil
		},
		"logLevel": func(value string) (err error) {
			if c.LogLevel, err = logrus.ParseLevel(strings.TrimSpace(value)); err != nil {
				return errors.New("write debug, info, warn or error")
			}
			return nil
		},
	}
}
