package install

import (
	"fmt"
	"slices"
)

const (
	pluginName         = "gpufence"
	tolerateAnnotation = "tolerate-missing-nri-plugins.noderesource.dev"
)

// validator has NRI's built-in validator require the plugin. The runtimes name its keys differently.
func (ls layers) validator(enable, required, tolerate key) ([]setting, string, error) {
	plugins, err := ls.strings(required)
	if !slices.Contains(plugins, pluginName) {
		plugins = append(plugins, pluginName)
	}
	settings := []setting{{key: enable, value: true}, {key: required, value: plugins}}
	_, value := ls.last(tolerate)
	annotation, _ := value.(string)
	if annotation == "" {
		annotation = tolerateAnnotation
	}
	note := fmt.Sprintf("While gpufence-nri is not connected, no container can be created unless its pod is annotated %s: \"true\".\n"+
		"Give that to static pods, the network's pods and the plugin's own.\n"+
		"This does not cover a plugin that times out, dies during a creation or has only just died. The sweep reports those containers.", annotation)
	return append(settings, setting{key: tolerate, value: annotation}), note, err
}

// stillRequired warns of a requirement that uninstall did not make, and so cannot remove.
func (ls layers) stillRequired(required key) string {
	l, _ := ls.last(required)
	if plugins, _ := l.strings(required); !slices.Contains(plugins, pluginName) {
		return ""
	}
	return l.at(required) + " still requires the plugin. Take it off that list and restart the runtime, or no container will start without gpufence-nri."
}

// noteSocket points out NRI settings that would keep the plugin from connecting.
func (p *planner) noteSocket(found layers, socket, closed key) {
	settings, _ := p.root.Settings(p.Config) // findHook has reported any error
	if l, value := found.last(closed); value == true {
		p.note(l.at(closed) + " admits only plugins that the runtime launches. Link gpufence-nri as /opt/nri/plugins/90-gpufence instead of running the service.")
	} else if l, value := found.last(socket); value != nil && value != "" && !sameSocket(fmt.Sprint(value), settings.NRISocket) {
		p.note(fmt.Sprintf("%s moves the NRI socket. Put nriSocket: %q in gpufence's configuration.", l.at(socket), value))
	}
}

func sameSocket(a, b string) bool { return a == b || "/var"+a == b || a == "/var"+b }
