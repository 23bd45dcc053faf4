// Writes zod.json: what zod emits for these types. Run it with `node zod.mjs > zod.json`, beside an installed zod.
import { z } from "zod";

const text = z.string();
const cat = z.object({ kind: z.literal("cat"), lives: z.int().min(1).max(9) });
const dog = z.object({ kind: z.literal("dog"), good: z.boolean() });
const tree = z.object({ name: z.enum(["a", "b"]), get children() { return z.array(tree).max(1); } });
const types = {
  record: z.record(text, z.int()),
  recordOfEnum: z.record(z.enum(["a", "b"]), z.boolean()),
  partialRecord: z.partialRecord(z.enum(["a", "b"]), z.boolean()),
  recordOfPattern: z.record(text.regex(/^[a-z]{2}$/), z.boolean()),
  recordOfLongKeys: z.record(text.min(2), z.boolean()),
  recordOfUuids: z.record(z.uuid(), z.boolean()),
  looseRecord: z.looseRecord(text.regex(/^x/), z.boolean()),
  startsWith: text.startsWith("a-b"),
  endsWith: text.endsWith(".txt"),
  includes: text.includes("a/b"),
  startsAndEnds: text.startsWith("a").endsWith("z"),
  lowercase: text.lowercase(),
  length: text.min(2).max(5),
  regex: text.regex(/^(?<area>\d{3})-\w\/\s\.$/),
  password: text.regex(/^(?=.*\d)[a-z\d]{30}$/),
  repeated: text.regex(/^([ab])\1$/),
  word: text.regex(/^\bcat\b$/),
  template: z.templateLiteral(["id-", z.int()]),
  ...Object.fromEntries(
    ["email", "uuid", "uuidv4", "uuidv7", "guid", "url", "httpUrl", "hostname", "emoji", "base64", "base64url", "hex", "jwt",
      "nanoid", "cuid", "cuid2", "ulid", "xid", "ksuid", "ipv4", "ipv6", "cidrv4", "cidrv6", "mac", "e164", "int", "int32",
      "uint32", "float32", "float64", "number", "boolean", "null", "any", "unknown", "json", "file",
    ].map((name) => [name, z[name]()]),
  ),
  hash: z.hash("md5"),
  date: z.iso.date(),
  time: z.iso.time(),
  datetime: z.iso.datetime(),
  localDatetime: z.iso.datetime({ local: true, offset: true }),
  duration: z.iso.duration(),
  positive: z.number().positive().lt(10),
  step: z.number().multipleOf(0.25),
  even: z.int().multipleOf(2).nonnegative(),
  literals: z.literal(["a", 1, null]),
  optional: text.optional(),
  nullable: text.max(3).nullable(),
  withDefault: z.int().default(3),
  never: z.never().optional(),
  tuple: z.tuple([text.max(2), z.boolean()]),
  tupleWithRest: z.tuple([z.boolean()], z.null()),
  nonempty: z.array(z.boolean()).nonempty(),
  union: z.union([text.max(3), z.int()]),
  discriminated: z.discriminatedUnion("kind", [cat, dog]),
  xor: z.xor([z.int().min(0).max(9), z.int().min(9).max(99)]),
  intersection: z.intersection(z.looseObject({ a: z.boolean() }), z.looseObject({ b: z.null() })),
  objectsJoined: z.intersection(z.object({ a: z.boolean() }), z.object({ b: z.null() })),
  loose: z.looseObject({ a: z.boolean() }),
  catchall: z.object({ a: z.boolean() }).catchall(z.null()),
  readonly: z.array(z.null()).readonly().describe("Nothing."),
  recursive: tree,
};
const lines = Object.entries(types).flatMap(([name, type]) =>
  ["draft-2020-12", "draft-7", "draft-4"].map((target) => {
    const { $schema, ...rest } = z.toJSONSchema(z.object({ value: type }), { target });
    return { name: target === "draft-2020-12" ? name : `${name}, ${target}`, schema: { $schema, ...rest }, body: JSON.stringify(rest) };
  }).filter((each, index, all) => all.findIndex((other) => other.body === each.body) === index),
);
console.log(`{\n${lines.map(({ name, schema }) => `${JSON.stringify(name)}: ${JSON.stringify(schema)}`).join(",\n")}\n}`);
