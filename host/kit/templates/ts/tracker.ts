import { type At, Tracker, files, requestReplay } from "./roundpen-sdk/tracker.js";

const FILE = "scalars.txt";

export default class Lines extends Tracker<{ prefix: string }> {
  static summary = "Writes each scalar to OUT/plugins/NAME/scalars.txt.";
  static settings = {
    prefix: { type: "string", default: "", doc: "Only names that start with this are written" },
  };

  state = { size: 0 };

  // The records after the saved state come again, so their lines must go.
  start() {
    files.truncate(FILE, this.state.size);
  }

  journalStart() {
    files.replace(FILE, "");
  }

  scalars(at: At, values: Record<string, number>) {
    const wanted = Object.keys(values).filter((name) => name.startsWith(this.settings.prefix));
    files.append(FILE, wanted.map((name) => `${at.step}\t${name}\t${values[name]}\n`).join(""));
  }

  // A resumed run repeats steps. The journal comes again, without the void ones.
  rewind() {
    requestReplay();
  }

  flush() {
    this.state.size = files.size(FILE) ?? 0;
  }
}
