// Runs a guarded graph that takes one table of floats, with nothing of rangead installed.
//
//   npm install && node score.js guarded.onnx '[[0.1, 0.2, 0.3, 0.4], [9, 9, 9, 9]]'

import { readFile } from "node:fs/promises";
import { InferenceSession, Tensor } from "onnxruntime-web";

const [path, json] = process.argv.slice(2);
const rows = JSON.parse(json);
const session = await InferenceSession.create(await readFile(path));
const input = new Tensor("float32", rows.flat(), [rows.length, rows[0].length]);
const { score, is_anomaly } = await session.run({ [session.inputNames[0]]: input });
console.log(JSON.stringify({ score: [...score.data], is_anomaly: [...is_anomaly.data].map(Boolean) }));
