package doctor

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpufence/gpufence/internal/install"
)

const nvidiaSpec = `{"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{"name": "0", "containerEdits":
	{"mounts": [{"hostPath": "/usr/lib/libcuda.so.550", "containerPath": "/lib/libcuda.so"}]}}]}`

// The simulator's tests cover the driver, the self-test and live runtimes.
func TestFindingsAboutFilesAndProcesses(t *testing.T) {
	type files = map[string]string
	for _, c := range []struct {
		files   files
		install string
		check   string
		status  Status
		text    string
	}{
		{nil, "", "mps", OK, ""},
		{files{"proc/7/comm": "nvidia-cuda-mps\n"}, "", "mps", Warn, "process 7"},
		{files{"sys/fs/selinux/enforce": "0"}, "", "selinux", OK, ""},
		{files{"sys/fs/selinux/enforce": "1"}, "", "selinux", Warn, "label=disable"},
		{files{"etc/gpufence/config.yaml": "mode: audit"}, "", "config", Warn, "mode: enforce"},
		{files{"etc/gpufence/config.yaml": "\nmode: x"}, "", "config", Fail, "line 2"},
		{files{"etc/gpufence/config.yaml": "stateDir: /f", "f": ""}, "", "state-dir", Fail, "not a directory"},
		{nil, "", "nvidia-cdi", Warn, "nvidia-ctk cdi generate"},
		{files{"etc/cdi/a.json": nvidiaSpec, "usr/lib/libcuda.so.550": ""}, "", "nvidia-cdi", OK, "a.json"},
		{files{"etc/cdi/a.json": nvidiaSpec}, "", "nvidia-cdi", Fail, "libcuda.so.550"},
		{files{"var/run/cdi/nvidia.yaml": "{"}, "", "nvidia-cdi", Fail, "nvidia.yaml"},
		{files{"usr/bin/podman": ""}, "", "podman", Warn, "gpufence install podman"},
		{nil, "podman", "podman", OK, ""},
		{nil, "podman", "gpufence-cdi", OK, ""},
		{nil, "podman", "nri-socket", Skip, ""},
		{files{"etc/containers/containers.conf": "[engine]\nhooks_dir = ['/new']"}, "podman", "podman", Fail, "zz-gpufence.conf"},
		{nil, "crio", "nri-socket", Fail, "restart the runtime"},
		{nil, "crio", "plugin", Fail, "systemctl enable"},
		{files{"proc/8/comm": "90-gpufence\n"}, "crio", "plugin", OK, "process 8"},
	} {
		root := t.TempDir()
		write := func(content files) {
			for name, text := range content {
				path := filepath.Join(root, name)
				if os.MkdirAll(filepath.Dir(path), 0o755) != nil || os.WriteFile(path, []byte(text), 0o755) != nil {
					t.Fatal("cannot write", path)
				}
			}
		}
		if write(files{"usr/bin/gpufence-hook": ""}); c.install != "" {
			if plan, err := install.Install(install.Root(root), c.install, install.Choices{}); err != nil || plan.Apply() != nil {
				t.Fatal("cannot install:", err)
			}
		}
		write(c.files)
		report := Examine(context.Background(), Options{Root: install.Root(root), SizesCommand: []string{"false"}})
		found := false
		for _, check := range report.Checks {
			found = found || check.Name == c.check && check.Status == c.status && strings.Contains(check.Detail+check.Fix, c.text)
			if (check.Status == Warn || check.Status == Fail) != (check.Fix != "") {
				t.Errorf("%+v: only warnings and failures have a fix, and all of them", check)
			}
		}
		if !found {
			t.Errorf("%+v:\n%s", c, report)
		}
	}
}

func TestReportsCannotDriveATerminal(t *testing.T) {
	text := Report{Checks: []Check{{"gpu", Fail, "é\x1b[2J\nok", "\tx"}}}.String()
	if want := "fail  gpu  é\\x1b[2J\\nok\n           fix: \\tx\n\nfailures: 1, warnings: 0\n"; text != want {
		t.Errorf("got %q", text)
	}
}
