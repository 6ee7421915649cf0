// Holds the network. It trains off the page's thread, and in short turns, so that it also answers while it trains.

import init, { Digits } from "./digits.js";

const STEPS_PER_TURN = 10;
const TURNS_PER_TEST = 10;

const loaded = init();
let network;

async function train(seed, steps) {
  network?.free();
  network = new Digits(seed);
  const start = performance.now();
  let accuracy;
  for (let turn = 1; turn * STEPS_PER_TURN <= steps; turn++) {
    let loss = 0;
    for (let step = 0; step < STEPS_PER_TURN; step++) loss += network.step() / STEPS_PER_TURN;
    if (turn === 1 || turn % TURNS_PER_TEST === 0) accuracy = network.accuracy();
    postMessage({ progress: { step: turn * STEPS_PER_TURN, loss, accuracy, seconds: (performance.now() - start) / 1000 } });
    await new Promise((resume) => setTimeout(resume));
  }
}

onmessage = async ({ data }) => {
  try {
    await loaded;
    if (data.train) await train(data.train.seed, data.train.steps);
    if (data.pixels) postMessage({ probabilities: network.predict(data.pixels) });
  } catch (error) {
    postMessage({ failure: error.message });
  }
};
