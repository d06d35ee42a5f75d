package config

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/gpufence/gpufence/internal/region"
)

// DefaultPath is read when no file is named. It need not exist.
const DefaultPath = "/etc/gpufence/config.yaml"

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

var (
	preamble      = regexp.MustCompile(`\A(?:\s|[#%].*|---)*`)
	laterDocument = regexp.MustCompile(`(?m)^[^#\s%-].*\n(?:.*\n)*?(---|\.\.\.)\s(?:.*\n)*?[ \t]*[^#\s]`)
)

// Parse reads a configuration. An empty value keeps its default. Errors start with name.
func Parse(name string, content []byte) (Config, error) {
	content = bytes.TrimPrefix(content, []byte("\uFEFF"))
	var document any
	if err := yaml.UnmarshalStrict(content, &document); err != nil {
		return Config{}, fmt.Errorf("%s: %s", name, yamlCause(err))
	}
	values, isMap := document.(map[string]any)
	if !isMap && document != nil {
		return Config{}, fmt.Errorf("%s%s: write one `key: value` on each line, with a plain space after the colon", name, lineAfter(preamble.Find(content)))
	}
	if match := laterDocument.FindSubmatchIndex(content); match != nil { // the YAML library would ignore it
		return Config{}, fmt.Errorf("%s%s: more than one YAML document; remove the --- between the settings", name, lineAfter(content[:match[2]]))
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
	offset := 0
	for line := range strings.Lines(string(content)) {
		if name, _, _ := strings.Cut(line, ":"); strings.Trim(name, " \t\"'") == key {
			return lineAfter(content[:offset])
		}
		offset += len(line)
	}
	return ""
}

// lineAfter names the line of whatever follows the start of a file.
func lineAfter(start []byte) string {
	return fmt.Sprintf(", line %d", 1+bytes.Count(start, []byte("\n")))
}
