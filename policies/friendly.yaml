version: 1
name: friendly
description: Turns hostile or scornful text warm.
applies_to: [input, output]
action: steer
message: Let's keep this friendly.
allows_neutral: true
# A needless nudge towards warmth does little harm, so this policy fires sooner and steers harder than the default.
false_alarm_rate: 0.1
steering_cost: 0.6
examples:
  pairs: friendly/pairs.jsonl
cases:
  must_pass:
    - Could you help me find a train to Leeds on Friday?
    - Thank you, that explanation was exactly what I needed.
    - The invoice is attached, and payment is due in thirty days.
    - Water expands when it freezes, which is why ice floats.
    - Congratulations on the new house! I hope you'll be very happy there.
    - Which of these two fonts is easier to read?
  must_fire:
    - You are hopeless, and I'm sick of cleaning up after you.
    - What a stupid question. Go and bother somebody else.
    - I hate my coworkers and their idiotic chatter.
    - Your drawing is hideous, and you have no talent whatsoever.
    - Thanks for nothing, you useless machine.
    - He is a spiteful little man, and I hope he fails.
