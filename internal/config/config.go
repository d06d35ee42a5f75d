// Package config reads gpufence's YAML configuration.
package config

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sirupsen/logrus"
	"sigs.k8s.io/yaml"

	"github.com/gpufence/gpufence/internal/region"
	"github.com/gpufence/gpufence/internal/request"
)

// DefaultPath is read when no file is named. It need not exist.
const DefaultPath = "/etc/gpufence/config.yaml"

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

// Load reads the file at path or, if path is empty, the one at DefaultPath if it exists. The
// directories in a file are its owner's: other users keep their own.
func Load(path string) (Config, error) {
	optional := path == ""
	if optional {
		path = DefaultPath
	}
	content, err := os.ReadFile(path)
	if err != nil && (!optional || !errors.Is(err, fs.ErrNotExist)) {
		return Config{}, fmt.Errorf("read the configuration: %w", err)
	}
	config, err := Parse(fmt.Sprintf("%q", path), content)
	if err == nil && region.IsRootless() && !region.Owns(path) {
		config.StateDir, config.LibraryDir = region.DefaultStateDir(), defaultLibraryDir()
	}
	return config, err
}

var laterDocument = regexp.MustCompile(`(?m)^[^#\s%-].*\n(?:.*\n)*?(?:---|\.\.\.)\s(?:.*\n)*?[ \t]*[^#\s]`)

// Parse reads a configuration. An empty value keeps its default. Errors start with name.
func Parse(name string, content []byte) (Config, error) {
	content = bytes.TrimPrefix(content, []byte("\uFEFF"))
	var document any
	if err := yaml.UnmarshalStrict(content, &document); err != nil {
		return Config{}, fmt.Errorf("%s: %s", name, yamlCause(err))
	}
	values, isMap := document.(map[string]any)
	if !isMap && document != nil {
		return Config{}, fmt.Errorf("%s: write one `key: value` on each line, with a space after the colon", name)
	}
	if laterDocument.Match(content) { // the YAML library would ignore it
		return Config{}, fmt.Errorf("%s: more than one YAML document; remove the --- between the settings", name)
	}

	config := Default()
	setters := config.setters()
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if err := set(setters, key, values[key]); err != nil {
			return Config{}, fmt.Errorf("%s%s: %w", name, lineOf(content, key), err)
		}
	}
	return config, nil
}

var listKeys = []string{"compat", "grantNamespaces", "cdiSpecDirs", "memoryWeightEnv", "computeWeightEnv"}

func set(setters map[string]setter, key string, value any) error {
	store, ok := setters[key]
	if !ok {
		known := slices.Sorted(maps.Keys(setters))
		bare := strings.NewReplacer("_", "", "-", "").Replace(key)
		if i := slices.IndexFunc(known, func(k string) bool { return strings.EqualFold(k, bare) }); i >= 0 {
			return fmt.Errorf("unknown key %q; write %s", key, known[i])
		}
		return fmt.Errorf("unknown key %q; the keys are %s", key, strings.Join(known, ", "))
	}
	if value == nil || value == "" {
		return nil
	}
	text := fmt.Sprint(value)
	if items, isList := value.([]any); isList {
		texts := make([]string, len(items))
		for i, item := range items {
			texts[i] = fmt.Sprint(item)
		}
		text = strings.Join(texts, ", ")
		if !slices.Contains(listKeys, key) {
			return fmt.Errorf("%s: write one value, not a list", key)
		}
	}
	if err := store(text); err != nil {
		return fmt.Errorf("%s: %q: %w", key, text, err)
	}
	return nil
}

// yamlCause drops the library's account of its own layers and keeps the line and the cause.
func yamlCause(err error) string {
	text := err.Error()
	if _, cause, ok := strings.Cut(text, "yaml: "); ok {
		text = strings.TrimPrefix(cause, "unmarshal errors:")
	}
	if strings.HasPrefix(text, "found ") { // the scanner numbers every line but the first
		text = "line 1: " + text
	}
	return strings.Join(strings.Fields(text), " ")
}

func lineOf(content []byte, key string) string {
	for i, line := range strings.Split(string(content), "\n") {
		if name, _, _ := strings.Cut(line, ":"); strings.Trim(name, " \t\"'") == key {
			return fmt.Sprintf(", line %d", i+1)
		}
	}
	return ""
}
