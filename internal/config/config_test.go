package config

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/sirupsen/logrus"

	"github.com/gpufence/gpufence/internal/request"
)

func TestTheShippedFileHasEveryKeyAtItsDefault(t *testing.T) {
	const path = "../../configs/gpufence.yaml"
	content, _ := os.ReadFile(path)
	got, err := Parse(path, content)
	want := Default()
	want.StateDir, want.LibraryDir = "/run/gpufence", "/var/lib/gpufence" // root's
	if !reflect.DeepEqual(got, want) || err != nil {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
	for key := range got.setters() {
		if lineOf(content, key) == "" {
			t.Errorf("%s is not described", key)
		}
	}
}

var sameSettings = []string{
	"injection: env\nlogLevel: debug\nnriIndex: 5\nstateDir: /a b/ü#c\n",
	"\uFEFFinjection: ENV\r\nlogLevel: Debug # why\r\nnriIndex: '05'\r\nstateDir: \"/a b/ü#c/\"",
	"# top\n---\n  injection: env\n  logLevel: debug\n  nriIndex: 05\n  stateDir: /a b/ü#c\n  library:\n...\n",
	`{"injection": "env", "logLevel": "debug", "nriIndex": 5, "stateDir": "/a b/ü#c"}`,
}

func TestFilesAsPeopleWriteThem(t *testing.T) {
	want := Default()
	want.Injection, want.LogLevel, want.NRIIndex, want.StateDir = request.InjectEnv, logrus.DebugLevel, "05", "/a b/ü#c"
	for _, text := range sameSettings {
		if got, err := Parse("f", []byte(text)); !reflect.DeepEqual(got, want) || err != nil {
			t.Errorf("%q: got %+v, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "\n", "# nothing\n", "---\n"} {
		if got, err := Parse("f", []byte(text)); !reflect.DeepEqual(got, Default()) || err != nil {
			t.Errorf("%q: got %+v, %v", text, got, err)
		}
	}
}

var mistakes = map[string]string{
	"\ncolour: red":                        `f, line 2: unknown key "colour"; the keys are `,
	"state_dir: /a":                        "write stateDir",
	"LogLevel: info":                       "write logLevel",
	"stateDir: run":                        `f, line 1: stateDir: "run": write an absolute path`,
	"```yaml":                              "line 1: found character",
	"stateDir: [/a]":                       "write one value",
	"logLevel: loud":                       "write debug, info",
	"logFormat: xml":                       "text json",
	"injection: yes":                       "write file",
	"sweepInterval: 5":                     "such as 5s",
	"overLimit: stop":                      "report kill",
	"nriIndex: 100":                        "0 to 99",
	"logLevel: info\nlogLevel: debug":      `line 2: key "logLevel" already set`,
	"logLevel: info\n\tstateDir: /a":       "line 2",
	"logLevel:info":                        "f, line 1: write one `key: value` on each line, with a plain space after the colon",
	"# a\r\n---\r\n\r\nmode:\u00a0audit":   "f, line 4: write one `key: value` on each line, with a plain space",
	"logLevel: info\n---\nlogLevel: debug": "f, line 2: more than one YAML document",
}

func TestMistakesNameTheirCause(t *testing.T) {
	for text, want := range mistakes {
		if _, err := Parse("f", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v; want %q", text, err, want)
		}
	}
	if _, err := Load(filepath.Join(t.TempDir(), "absent.yaml")); err == nil {
		t.Error("a named file that is missing was accepted")
	}
}

func FuzzParse(f *testing.F) {
	for _, text := range sameSettings {
		f.Add([]byte(text))
	}
	for text := range mistakes {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		got, err := Parse("f", content)
		if err == nil && (!filepath.IsAbs(got.StateDir) || len(got.NRIIndex) != 2 || got.Injection == "") {
			t.Errorf("%q gave %+v", content, got)
		}
	})
}

func TestListsAsPeopleWriteThem(t *testing.T) {
	for _, text := range []string{"compat: [hami, KAI]", "compat:\n  - hami\n  - kai", "compat: hami, kai"} {
		if got, err := Parse("f", []byte(text)); err != nil || !reflect.DeepEqual(got.Compat, []Compat{HAMi, KAI}) {
			t.Errorf("%q: got %v, %v", text, got.Compat, err)
		}
	}
	for text, fix := range map[string]string{
		"compat: [hami, volcano]": "one of hami kai", "mode: [audit]": "not a list", "memoryOvercommit: nan": "from 1 to 100",
		"memoryOvercommit: 0.5": "from 1 to 100", "metricsAddress: 9412": "host and a port", "memoryWeightEnv: [A=B]": "names of variables",
	} {
		if _, err := Parse("f", []byte(text)); err == nil || !strings.Contains(err.Error(), fix) {
			t.Errorf("%q: got %v, want %q in it", text, err, fix)
		}
	}
}
