import { Tracker, output } from "./roundpen-sdk/tracker.js";

export default class Lines extends Tracker {
  static summary = "Writes each scalar to OUT/plugins/NAME/scalars.txt.";
  static settings = {
    prefix: { type: "string", default: "", doc: "Only names that start with this are written" },
  };

  scalars(at, values) {
    const wanted = Object.keys(values).filter((name) => name.startsWith(this.settings.prefix));
    const lines = wanted.map((name) => `${at.step}\t${name}\t${values[name]}\n`);
    // A record may come again after a crash. Unlike `files.append`, this keeps one copy.
    output.append("scalars.txt", at, lines.join(""));
  }

  /** The run resumed from a checkpoint, and will repeat the steps after it. */
  rewind(at, keptSeq) {
    output.rewind(keptSeq);
  }
}
