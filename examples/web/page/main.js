// Joins the page to the worker that holds the network.

import { Curve } from "./curve.js";
import { Pad } from "./pad.js";

const STEPS = 2000;

const element = (id) => document.getElementById(id);
const worker = new Worker("worker.js", { type: "module" });
const pad = new Pad(element("pad"), ask);
const bars = Array.from({ length: 10 }, (_, digit) => Object.assign(document.createElement("li"), { textContent: digit }));
let curve;
let seed = 0;

function train() {
  curve = new Curve(element("curve"), STEPS);
  element("again").disabled = true;
  worker.postMessage({ train: { seed: seed++, steps: STEPS } });
}

function ask() {
  const pixels = pad.pixels();
  const seen = new ImageData(8, 8);
  pixels?.forEach((value, pixel) => (seen.data[4 * pixel + 3] = 255 * value));
  element("seen").getContext("2d").putImageData(seen, 0, 0);
  if (pixels) worker.postMessage({ pixels });
  else showAnswer();
}

function showAnswer(probabilities) {
  element("digit").value = probabilities?.indexOf(Math.max(...probabilities)) ?? "";
  bars.forEach((bar, digit) => bar.style.setProperty("--share", `${100 * (probabilities?.[digit] ?? 0)}%`));
}

function showProgress({ step, loss, accuracy, seconds }) {
  curve.add(step, loss);
  const state = step < STEPS ? `Step ${step} of ${STEPS}, loss ${loss.toFixed(3)}` : `Trained for ${STEPS} steps in ${seconds.toFixed(1)} s`;
  element("status").textContent = `${state}. It reads ${(100 * accuracy).toFixed(1)}% of unseen digits correctly.`;
  element("again").disabled = step < STEPS;
  ask();
}

function showFailure(message) {
  element("status").textContent = `The network cannot run: ${message}`;
}

worker.onmessage = ({ data }) => {
  if (data.progress) showProgress(data.progress);
  // The pad may have been cleared since the question.
  if (data.probabilities && pad.strokes.length > 0) showAnswer(data.probabilities);
  if (data.failure) showFailure(data.failure);
};
worker.onerror = (error) => showFailure(error.message ?? "its script did not load");

element("probabilities").append(...bars);
element("again").onclick = train;
element("clear").onclick = () => pad.clear();
train();
