// The loss over the steps, on a logarithmic scale.

const PLOT = { left: 44, right: 460, top: 10, bottom: 256 };
const LOSSES = [0.01, 0.03, 0.1, 0.3, 1, 3];

export class Curve {
  constructor(svg, steps) {
    const [least, most] = [LOSSES[0], LOSSES.at(-1)];
    this.x = (step) => PLOT.left + ((PLOT.right - PLOT.left) * step) / steps;
    this.y = (loss) => PLOT.top + ((PLOT.bottom - PLOT.top) * Math.log(Math.max(loss, least) / most)) / Math.log(least / most);
    const rules = LOSSES.map(
      (loss) => `<line x1="${PLOT.left}" x2="${PLOT.right}" y1="${this.y(loss)}" y2="${this.y(loss)}"/>
        <text x="${PLOT.left - 8}" y="${this.y(loss) + 5}" text-anchor="end">${loss}</text>`,
    );
    const ticks = [0, 1, 2, 3, 4].map((quarter) => (quarter * steps) / 4);
    const labels = ticks.map((step) => `<text x="${this.x(step)}" y="${PLOT.bottom + 20}" text-anchor="middle">${step}</text>`);
    const title = `<text x="${this.x(steps / 2)}" y="${PLOT.bottom + 40}" text-anchor="middle">Step</text>`;
    svg.innerHTML = `${rules.join("")}${labels.join("")}${title}<polyline/>`;
    this.svg = svg;
    this.points = svg.querySelector("polyline").points;
  }

  add(step, loss) {
    this.points.appendItem(Object.assign(this.svg.createSVGPoint(), { x: this.x(step), y: this.y(loss) }));
  }
}
