package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/gpufence/gpufence/internal/install"
)

func (d *doctor) checkRuntimes() {
	for _, runtime := range install.Runtimes {
		switch command := "gpufence install " + runtime; {
		case d.Root.IsInstalled(runtime):
			d.checkInstall(runtime, command)
		case d.Root.FindProgram(runtime) != "":
			d.add(runtime, Warn, "present, but gpufence has not set it up", command)
		default:
			d.add(runtime, Skip, "not found", "")
		}
	}
}

// checkInstall passes if installing again would change nothing.
func (d *doctor) checkInstall(runtime, command string) {
	plan, err := install.Install(d.Root, runtime, install.Choices{})
	if errors.Is(err, fs.ErrPermission) {
		d.problem(runtime, Warn, err, "run this as root")
		return
	}
	if home, noHome := os.UserConfigDir(); err == nil && noHome == nil && runtime == "podman" && os.Geteuid() != 0 {
		err = d.Root.CheckPodmanUser(filepath.Join(home, "containers/containers.conf"))
	}
	switch {
	case err != nil:
		d.problem(runtime, Fail, err, "correct that, then run "+command)
	case len(plan.Changes) > 0:
		var paths []string
		for _, change := range plan.Changes {
			paths = append(paths, change.Path)
		}
		d.add(runtime, Fail, "missing or out of date: "+strings.Join(paths, ", "), command)
	case runtime == "podman":
		d.add(runtime, OK, "its hooks directory is set, and the hook is there", "")
	default:
		d.add(runtime, OK, "its configuration is as gpufence install left it", "")
	}
}

// A plugin that the runtime launches is named after its link.
var pluginName = regexp.MustCompile(`^(gpufence-nri|\d\d-gpufence)\n`)

func (d *doctor) checkNRI() {
	needed := d.Root.UsesNRI()
	socket, err := d.Root.Resolve(d.settings.NRISocket)
	if err == nil {
		var conn net.Conn
		if conn, err = net.DialTimeout("unix", socket, 5*time.Second); err == nil {
			_ = conn.Close()
		}
	}
	pid := d.findProcess(pluginName)
	comm, _ := fs.ReadFile(d.Root, "/proc/"+pid+"/comm")
	launched := pid != "" && !strings.HasPrefix(string(comm), "gpufence-nri")
	missing := Warn
	if needed {
		missing = Fail
	}
	switch {
	case err == nil:
		d.add("nri-socket", OK, socket, "")
	case launched:
		d.add("nri-socket", Skip, "the runtime launches the plugin", "")
	case !needed && pid == "":
		d.add("nri-socket", Skip, "no runtime is set up to use NRI", "")
		return
	case errors.Is(err, fs.ErrPermission):
		d.add("nri-socket", Warn, "this user may not reach "+d.settings.NRISocket, "run this as root")
	default:
		d.add("nri-socket", Fail, fmt.Sprintf("%v, so annotations do nothing", err), "restart the runtime after gpufence install, or set nriSocket to its socket")
	}
	if pid == "" {
		d.add("plugin", missing, "gpufence-nri is not running, so annotations do nothing", "systemctl enable --now gpufence-nri")
	} else {
		d.add("plugin", OK, "running as process "+pid, "")
	}
}
