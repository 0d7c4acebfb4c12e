// A small time chart, in SVG.

import { html, show, span, svg } from "./dom.js";
import { clockTime, duration } from "./format.js";

const HEIGHT = 112;
const MARGIN = { left: 44, top: 8, bottom: 18 };
const LONGEST = 900;
const GAP = 30; // for longer than this, nobody was watching

/** The least of 1, 2, 4, 6, 10, 20... that is at least `value`, so that its half is round too. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 10].find((step) => step * power >= value * 0.999);
}

/** Split the points where a value is missing, or time has passed unseen. */
function runs(points) {
  const found = [];
  points.forEach((point, index) => {
    if (point.value === undefined) return;
    const last = points[index - 1];
    if (last?.value === undefined || point.at - last.at > GAP) found.push([]);
    found.at(-1).push(point);
  });
  return found;
}

export class Chart {
  /** `headline` gives [figure, note] for a sample. `least` is the lowest top of the scale. */
  constructor(figure, { title, headline, tick, least, stacked = false }) {
    Object.assign(this, { title, headline, tick, least, stacked, samples: [] });
    this.caption = html("figcaption");
    this.plot = svg("svg", { height: HEIGHT, role: "img", "aria-label": `${title} over time` });
    figure.append(this.caption, this.plot);
    new ResizeObserver(() => this.draw()).observe(figure);
    this.plot.addEventListener("pointermove", (event) => this.point(event.offsetX));
    this.plot.addEventListener("pointerleave", () => this.point(undefined));
  }

  /** Each series has a `colour` class, a `label` if it needs one, and a `value` for a sample. */
  update(samples, series) {
    Object.assign(this, { samples, series });
    this.draw();
  }

  point(x) {
    this.pointer = x;
    this.draw();
  }

  draw() {
    const width = this.plot.clientWidth;
    if (!this.samples.length || !width) return;
    const end = this.samples.at(-1).at;
    const samples = this.samples.filter(({ at }) => at >= end - LONGEST);
    const seconds = 60 * Math.max(1, Math.ceil((end - samples[0].at) / 60));
    const layers = this.layers(samples);
    const peaks = layers.map(({ points }) => Math.max(...points.map(({ value }) => value ?? 0)));
    const top = roundUp(Math.max(this.least, ...peaks));
    const x = (at) => width - 3 - ((end - at) / seconds) * (width - 3 - MARGIN.left);
    const y = (value) => MARGIN.top + (1 - value / top) * (HEIGHT - MARGIN.top - MARGIN.bottom);
    const away = ({ at }) => Math.abs(x(at) - this.pointer);
    const picked = this.pointer && samples.reduce((a, b) => (away(a) <= away(b) ? a : b));
    show(
      this.plot,
      [0, top / 2, top].flatMap((value) => [
        svg("line", { x1: MARGIN.left, x2: width, y1: y(value), y2: y(value) }),
        svg("text", { x: MARGIN.left - 6, y: y(value) + 4, class: "end" }, value && this.tick(value)),
      ]),
      svg("text", { x: MARGIN.left, y: HEIGHT - 3 }, `${duration(seconds)} ago`),
      svg("text", { x: width, y: HEIGHT - 3, class: "end" }, "now"),
      layers.map((layer) => shape(layer, x, y)).reverse(),
      picked && svg("line", { x1: x(picked.at), x2: x(picked.at), y1: 0, y2: y(0), class: "pick" }),
    );
    this.describe(picked);
  }

  layers(samples) {
    const floors = samples.map(() => 0);
    return this.series.map(({ colour, value }) => ({
      colour,
      points: samples.map((sample, index) => {
        const floor = floors[index];
        if (!this.stacked) return { at: sample.at, floor, value: value(sample) };
        const idle = !samples.slice(Math.max(index - 1, 0), index + 2).some(value);
        floors[index] += value(sample);
        return { at: sample.at, floor, value: idle && floor ? undefined : floors[index] };
      }),
    }));
  }

  describe(picked) {
    const [figure, note] = this.headline(picked || this.samples.at(-1));
    const legend = this.series
      .filter(({ label }) => label)
      .map(({ colour, label }) => span(`key ${colour}`, label));
    show(
      this.caption,
      html("h2", {}, this.title),
      span("legend", picked ? clockTime(picked.at) : legend),
      html("p", {}, html("strong", {}, figure), " ", span("muted", note)),
    );
  }
}

function shape({ colour, points }, x, y) {
  const path = (run, field) => run.map((p) => `${x(p.at).toFixed(1)},${y(p[field]).toFixed(1)}`);
  const parts = runs(points).flatMap((run) => {
    const edge = path(run, "value");
    return [
      svg("polygon", { points: [...edge, ...path(run, "floor").reverse()].join(" ") }),
      svg("polyline", { points: [edge[0], ...edge].join(" ") }), // a lone point makes a dot
    ];
  });
  return svg("g", { class: colour }, parts);
}
