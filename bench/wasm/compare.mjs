// Times ONNX models under node on one thread, in turn with onnxruntime-web, and compares the results.
//
//     node compare.mjs BINDINGS MODEL...
//
// BINDINGS is the folder that `wasm-bindgen --target nodejs` wrote. A model takes a picture of 224 × 224, or 128 tokens.

import fs from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";

// Unlike `import`, this looks in NODE_PATH too.
const require = createRequire(import.meta.url);
const ort = require("onnxruntime-web");
const [bindings, ...models] = process.argv.slice(2);
const { Runner } = require(path.resolve(bindings, "predictor.js"));
ort.env.wasm.numThreads = 1;

// The engine optimises a function only after it has run for a while.
const WARM_RUNS = 5;
const TIMED_RUNS = 15;

function input(name) {
  const tokens = (value) => new ort.Tensor("int64", BigInt64Array.from({ length: 128 }, (_, at) => BigInt(value(at))), [1, 128]);
  if (name === "input_ids") return tokens((at) => 1000 + 37 * at);
  if (name === "attention_mask") return tokens(() => 1);
  if (name === "token_type_ids") return tokens(() => 0);
  return new ort.Tensor("float32", Float32Array.from({ length: 3 * 224 * 224 }, (_, at) => Math.sin(at)), [1, 3, 224, 224]);
}

for (const model of models) {
  const bytes = fs.readFileSync(model);
  const session = await ort.InferenceSession.create(bytes, { executionProviders: ["wasm"] });
  const feed = Object.fromEntries(session.inputNames.map((name) => [name, input(name)]));
  const runner = new Runner(bytes);
  for (const [name, { type, dims, data }] of Object.entries(feed)) {
    runner[type === "int64" ? "add_integers" : "add_floats"](name, dims, data);
  }

  const [output] = session.outputNames;
  const contenders = [() => runner.run(output), async () => (await session.run(feed))[output].data];
  const times = [[], []];
  const results = [];
  for (let run = 0; run < WARM_RUNS + TIMED_RUNS; run++) {
    for (const [index, contender] of contenders.entries()) {
      const start = performance.now();
      results[index] = await contender();
      times[index].push(performance.now() - start);
    }
  }
  const [ours, theirs] = times.map((own) => own.slice(WARM_RUNS).sort((a, b) => a - b)[TIMED_RUNS >> 1]);
  const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  const difference = largest(results[0].map((value, at) => value - results[1][at])) / largest(results[1]);
  console.log(
    `${path.basename(model)}: ours ${ours.toFixed(1)} ms, onnxruntime-web ${theirs.toFixed(1)} ms, speed-up ${(theirs / ours).toFixed(2)}, ` +
      `largest difference ${difference.toExponential(1)} of the largest output`,
  );
  runner.free();
  await session.release();
}
