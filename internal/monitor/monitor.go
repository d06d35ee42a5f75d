// Package monitor serves the daemon's metrics and health over HTTP.
package monitor

import (
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/gpufence/gpufence/internal/config"
	"github.com/gpufence/gpufence/internal/status"
	"github.com/gpufence/gpufence/internal/version"
	"github.com/gpufence/gpufence/internal/warden"
)

// nvmlPatience is well inside Prometheus' usual ten seconds, so a hung GPU costs only its own series.
const nvmlPatience = 2 * time.Second

// Result is what became of a container at its creation.
type Result string

// The results.
const (
	Fenced    Result = "fenced"
	Refused   Result = "refused"
	Spared    Result = "spared" // an audit would have refused it
	Untouched Result = "untouched"
)

// Monitor is safe for concurrent use.
type Monitor struct {
	registry    *prometheus.Registry
	connected   atomic.Bool
	connections prometheus.Counter
	creations   *prometheus.HistogramVec
}

// New returns a monitor that reads nothing until it is scraped.
func New(settings config.Config, gpus status.GPUs, sweeps func() warden.Stats) (*Monitor, error) {
	reader, err := status.NewReader(settings, gpus, nvmlPatience)
	if err != nil {
		return nil, err
	}
	m := &Monitor{
		registry:    prometheus.NewRegistry(),
		connections: prometheus.NewCounter(prometheus.CounterOpts{Name: "gpufence_nri_connections_total", Help: "Connections made to the runtime."}),
		creations: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "gpufence_nri_create_duration_seconds", Help: "Time taken to answer for a new container. The runtime waits two seconds.",
			Buckets: []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2},
		}, []string{"result"}),
	}
	for _, result := range []Result{Fenced, Refused, Spared, Untouched} {
		m.creations.WithLabelValues(string(result)) // or the first of each would show no increase
	}
	counter := func(name, help string, value func(warden.Stats) float64) prometheus.Collector {
		return prometheus.NewCounterFunc(prometheus.CounterOpts{Name: name, Help: help}, func() float64 { return value(sweeps()) })
	}
	m.registry.MustRegister(
		collector{reader, slices.Contains(settings.Compat, config.HAMi)}, m.connections, m.creations,
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "gpufence_nri_connected", Help: "Whether the runtime is asking about new containers."},
			func() float64 { return truth(m.connected.Load()) }),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "gpufence_build_info", Help: "The daemon's version and mode.",
			ConstLabels: prometheus.Labels{"version": version.Version, "mode": string(settings.Mode)},
		}, func() float64 { return 1 }),
		counter("gpufence_sweeps_total", "Sweeps finished.", func(s warden.Stats) float64 { return float64(s.Sweeps) }),
		counter("gpufence_sweep_seconds_total", "Time spent in sweeps.", func(s warden.Stats) float64 { return s.Took.Seconds() }),
		counter("gpufence_sweep_kills_total", "Processes that the sweep killed.", func(s warden.Stats) float64 { return float64(s.Kills) }),
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
	)
	return m, nil
}

// SetConnected notes that the runtime has taken the daemon on, or has gone.
func (m *Monitor) SetConnected(connected bool) {
	if !m.connected.Swap(connected) && connected {
		m.connections.Inc()
	}
}

// Created notes how a new container was answered.
func (m *Monitor) Created(result Result, took time.Duration) {
	m.creations.WithLabelValues(string(result)).Observe(took.Seconds())
}

func (m *Monitor) ready() error {
	if !m.connected.Load() {
		return errors.New("not connected to the runtime; check that it runs and has NRI enabled")
	}
	return nil
}
