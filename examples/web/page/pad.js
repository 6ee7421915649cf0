// A canvas to draw on, and the drawing as the data set would have it.

// The data set's digits were scaled to fill the height of 32 × 32 dots, which were then counted in blocks of 4 × 4.
const DOTS = 32;
const BLOCK = 4;
const SIDE = DOTS / BLOCK;
// How thick its strokes are, and how wide its widest digits, in dots.
const STROKE = 5;
const WIDEST = 23;

function trace(context, strokes, width, place) {
  Object.assign(context, { lineWidth: width, lineCap: "round", lineJoin: "round" });
  context.beginPath();
  for (const stroke of strokes) {
    context.moveTo(...place(stroke[0]));
    // The offset makes a dot of a stroke that has not moved.
    for (const [x, y] of stroke.map(place)) context.lineTo(x + 0.01, y);
  }
  context.stroke();
}

export class Pad {
  strokes = [];

  constructor(canvas, onChange) {
    this.canvas = canvas;
    this.onChange = onChange;
    const point = (event) => [event.offsetX, event.offsetY].map((at) => (at * canvas.width) / canvas.clientWidth);
    canvas.onpointerdown = (event) => {
      if (!event.isPrimary || event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      this.strokes.push([point(event)]);
      this.redraw();
    };
    canvas.onpointermove = (event) => {
      if (!event.isPrimary || !canvas.hasPointerCapture(event.pointerId)) return;
      this.strokes.at(-1)?.push(point(event));
      this.redraw();
    };
  }

  clear() {
    this.strokes = [];
    this.redraw();
  }

  redraw() {
    const context = this.canvas.getContext("2d");
    context.reset();
    context.strokeStyle = getComputedStyle(this.canvas).color;
    trace(context, this.strokes, this.canvas.width / 20, (point) => point);
    this.onChange();
  }

  // 8 × 8 pixels from 0 to 1, or nothing if the pad is empty.
  pixels() {
    const points = this.strokes.flat();
    if (points.length === 0) return undefined;
    const [across, down] = [0, 1].map((axis) => {
      const all = points.map((point) => point[axis]);
      const [least, most] = [Math.min(...all), Math.max(...all)];
      return { middle: (least + most) / 2, size: Math.max(most - least, 1) };
    });
    const scaleDown = (DOTS - STROKE) / down.size;
    const scaleAcross = Math.min(scaleDown, (WIDEST - STROKE) / across.size);
    const context = new OffscreenCanvas(DOTS, DOTS).getContext("2d", { willReadFrequently: true });
    const place = ([x, y]) => [DOTS / 2 + (x - across.middle) * scaleAcross, DOTS / 2 + (y - down.middle) * scaleDown];
    trace(context, this.strokes, STROKE, place);

    const colours = context.getImageData(0, 0, DOTS, DOTS).data;
    const pixels = new Float32Array(SIDE * SIDE);
    for (let dot = 0; dot < DOTS * DOTS; dot++) {
      const [row, column] = [dot / DOTS, dot % DOTS].map((at) => Math.floor(at / BLOCK));
      pixels[row * SIDE + column] += colours[4 * dot + 3] / 255 / BLOCK ** 2;
    }
    return pixels;
  }
}
