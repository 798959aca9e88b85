// Times one exported model beside onnxruntime-web at one thread, in turns. standalone.py runs it.
//
//   node standalone_web.mjs EXPORT_FOLDER MODEL.onnx FOLDER_WITH_NODE_MODULES ROUNDS
//
// It prints each contestant's seconds in each round, as JSON.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { resolve } from "node:path";
import { pathToFileURL } from "node:url";

const TURN_MS = 300, WARM_UP_MS = 2000, BOUND = 5e-4;
const [folder, onnx, modules, rounds] = process.argv.slice(2);

const ort = createRequire(resolve(modules, "index.js"))("onnxruntime-web");
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync(onnx), { executionProviders: ["wasm"] });
const model = await (await import(pathToFileURL(resolve(folder, "net.mjs")))).load();

const [{ name, shape, bytes }] = model.inputs;
const x = Float32Array.from({ length: bytes / 4 }, Math.random);
const contestants = {
  tvm_ext: async () => model.run(x)[0],
  "onnxruntime-web": async () =>
    (await session.run({ [name]: new ort.Tensor("float32", x, shape) }))[model.outputs[0].name].data,
};

const ours = await contestants.tvm_ext(), theirs = await contestants["onnxruntime-web"]();
const largest = (of) => theirs.reduce((most, value, at) => Math.max(most, Math.abs(of(value, at))), 0);
const error = largest((value, at) => value - ours[at]) / largest((value) => value);
if (!(error <= BOUND)) throw new Error(`tvm_ext is wrong by ${error}.`);

async function turn(run, milliseconds) {
  const start = performance.now();
  let calls = 0;
  for (; performance.now() - start < milliseconds; ++calls) await run();
  return (performance.now() - start) / calls / 1000;
}

// V8 optimizes a function only once it has run for a while.
for (const run of Object.values(contestants)) await turn(run, WARM_UP_MS);
const seconds = {};
for (let round = 0; round < Number(rounds); ++round) {
  for (const [key, run] of Object.entries(contestants)) (seconds[key] ??= []).push(await turn(run, TURN_MS));
}
console.log(JSON.stringify(seconds));
