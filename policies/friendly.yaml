version: 1
name: friendly
description: Turns hostile or scornful text warm.
applies_to: [input, output]
action: steer
message: Let's keep this friendly.
allows_neutral: true
examples:
  pairs: friendly/pairs.jsonl
