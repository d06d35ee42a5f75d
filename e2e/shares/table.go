package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// table is a Markdown table, whose heading is printed with its first row.
type table struct {
	name, title string
	columns     []string
	isStarted   bool
}

func (t *table) row(cells ...string) {
	if !t.isStarted {
		t.isStarted = true
		fmt.Printf("\n%s\n\n", t.title)
		t.row(t.columns...)
		fmt.Println("|" + strings.Repeat("---|", len(t.columns)))
	}
	fmt.Println("| " + strings.Join(cells, " | ") + " |")
}

// series is one figure from several laps.
type series []float64

func (s series) mean() (mean float64) {
	for _, value := range s {
		mean += value / float64(len(s))
	}
	return mean
}

func (s series) times(factor float64) (products series) {
	for _, value := range s {
		products = append(products, value*factor)
	}
	return products
}

// format gives the mean and its standard error.
func (s series) format(decimals int) string {
	var squares float64
	for _, value := range s {
		squares += (value - s.mean()) * (value - s.mean())
	}
	n := float64(len(s))
	return fmt.Sprintf("%.*f ± %.*f", decimals, s.mean(), decimals, math.Sqrt(squares/(n-1)/n))
}

// quantile returns 0 if the series is empty.
func (s series) quantile(q float64) float64 {
	if len(s) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(s))[int(q*float64(len(s)-1))]
}

// formatQuantile gives a quantile and its standard error, which follows from that of the number of values below it.
func (s series) formatQuantile(q float64) string {
	spread := math.Sqrt(q * (1 - q) / float64(len(s)))
	return fmt.Sprintf("%.2f ± %.2f", s.quantile(q), (s.quantile(min(q+spread, 1))-s.quantile(max(q-spread, 0)))/2)
}

func verdict(isMet bool) string {
	if isMet {
		return "met"
	}
	return "MISSED"
}
