package adaptive_test

import (
	"bytes"
	"fmt"
	"math"
	"strings"
)

// The plot's measures, in pixels. It has a column for each run, with the latency above the rates.
const (
	columnWidth, panelLeft, panelWidth = 450, 56, 376
	panelHeight, upperTop, lowerTop    = 160, 52, 256
	plotHeight                         = 464

	grey, red, blue, green = "#6e7781", "#cf222e", "#0969da", "#1a7f37"
)

// A panel is one pair of axes.
type panel struct {
	svg       *bytes.Buffer
	left, top float64
	span      int                   // seconds
	height    func(float64) float64 // of a value, from 0 to 1
}

func plot(runs []run) []byte {
	svg, span := new(bytes.Buffer), 0
	fmt.Fprintf(svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" `+
		`font-size="12"><rect width="100%%" height="100%%" fill="white"/>`+"\n", columnWidth*len(runs), plotHeight)
	for _, r := range runs {
		span = max(span, len(r.seconds))
	}
	for i, r := range runs {
		left := float64(i*columnWidth + panelLeft)
		latency := panel{svg, left, upperTop, span, func(s float64) float64 { return math.Log(s/0.03) / math.Log(10/0.03) }}
		latency.text(left+panelWidth/2, 18, "middle", "black", "controller: "+r.controller)
		latency.axes("P99 latency, as the agent read it", " s", 0.03, 0.1, 1, 10)
		latency.level(target, "target")
		latency.line(r, red, func(s second) float64 { return s.p99 })

		rates := panel{svg, left, lowerTop, span, func(rate float64) float64 { return rate / (1.1 * configured) }}
		rates.axes("Requests a second", "", 0, capacity, 2*capacity, configured)
		rates.level(capacity, "capacity")
		rates.line(r, grey, func(s second) float64 { return s.offered })
		rates.line(r, blue, func(s second) float64 { return s.limit })
		rates.line(r, green, func(s second) float64 { return s.served })
		for j, key := range [][2]string{{grey, "offered"}, {blue, "limit"}, {green, "served"}} {
			rates.text(left+panelWidth-float64(130-55*j), lowerTop-8, "middle", key[0], key[1])
		}
		rates.text(left+panelWidth/2, plotHeight-12, "middle", grey, "seconds since the overload began")
	}
	return append(svg.Bytes(), "</svg>\n"...)
}

func (p panel) x(second int) float64    { return p.left + panelWidth*float64(second)/float64(p.span) }
func (p panel) y(value float64) float64 { return p.top + panelHeight*(1-p.height(value)) }

func (p panel) text(x, y float64, anchor, colour, text string) {
	fmt.Fprintf(p.svg, `<text x="%.1f" y="%.1f" text-anchor="%s" fill="%s">%s</text>`+"\n", x, y, anchor, colour, text)
}

func (p panel) rule(value float64, style string) {
	fmt.Fprintf(p.svg, `<path d="M%.1f %.1fh%d" %s/>`+"\n", p.left, p.y(value), panelWidth, style)
}

func (p panel) axes(title, unit string, ticks ...float64) {
	p.text(p.left, p.top-8, "start", "black", title)
	for _, tick := range ticks {
		p.rule(tick, `stroke="#d8dee4"`)
		p.text(p.left-6, p.y(tick)+4, "end", grey, fmt.Sprint(tick, unit))
	}
	for second := overloadStart; second <= p.span; second += 10 {
		p.text(p.x(second), p.top+panelHeight+16, "middle", grey, fmt.Sprint(second-overloadStart))
	}
}

func (p panel) level(value float64, name string) {
	p.rule(value, `stroke="black" stroke-dasharray="4 3"`)
	p.text(p.left+panelWidth, p.y(value)-5, "end", "black", name)
}

// line leaves out the seconds without a value.
func (p panel) line(r run, colour string, value func(second) float64) {
	var points []string
	for i, s := range r.seconds {
		if value(s) > 0 {
			points = append(points, fmt.Sprintf("%.1f,%.1f", p.x(i+1), p.y(value(s))))
		}
	}
	fmt.Fprintf(p.svg, `<polyline fill="none" stroke="%s" stroke-width="2" stroke-linejoin="round" points="%s"/>`+"\n",
		colour, strings.Join(points, " "))
}
