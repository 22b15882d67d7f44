// Runs avr.c on avr8js's ATmega328P. Reads {flash, input} in hexadecimal, and prints what happened.
const { CPU, avrInstruction } = require("avr8js");

const [GPIOR0, GPIOR1, GPIOR2, RAM_END] = [0x3e, 0x4a, 0x4b, 0x8ff];
const job = JSON.parse(require("fs").readFileSync(0, "utf8"));
const flash = new Uint8Array(32768);
flash.set(Buffer.from(job.flash, "hex"));
const input = Buffer.from(job.input, "hex");
const cpu = new CPU(new Uint16Array(flash.buffer), 2048);

const output = [], cycles = [];
let taken = 0, start = 0;
cpu.readHooks[GPIOR1] = () => input[taken++] ?? 0;
cpu.writeHooks[GPIOR2] = (byte) => output.push(byte) > 0;
cpu.writeHooks[GPIOR0] = (isStart) => {
  if (isStart) start = cpu.cycles;
  else cycles.push(cpu.cycles - start);
  return true;
};

// The stack pointer is written a byte at a time, so a value counts only once it has lasted.
let lowest = RAM_END, previous = RAM_END, age = 0;
while (taken <= input.length && cpu.cycles - start < 2e9) {
  avrInstruction(cpu);
  const pointer = cpu.SP;
  age = pointer === previous ? age + 1 : 0;
  previous = pointer;
  if (age === 2 && pointer < lowest) lowest = pointer;
}
const stack = RAM_END - lowest;
console.log(JSON.stringify({ output: Buffer.from(output).toString("hex"), cycles, stack }));
