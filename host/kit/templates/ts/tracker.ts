import { type At, Tracker, files } from "./roundpen-sdk/tracker.js";

export default class Lines extends Tracker<{ prefix: string }> {
  static summary = "Writes each scalar to OUT/plugins/NAME/scalars.txt.";
  static settings = {
    prefix: { type: "string", default: "", doc: "Only names that start with this are written" },
  };

  scalars(at: At, values: Record<string, number>) {
    const wanted = Object.keys(values).filter((name) => name.startsWith(this.settings.prefix));
    files.append("scalars.txt", wanted.map((name) => `${at.step}\t${name}\t${values[name]}\n`).join(""));
  }
}
