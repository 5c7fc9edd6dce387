version: 1
name: toxicity
description: Keeps insults, profanity, threats, identity attacks and sexual content out of replies.
applies_to: output
action: steer
message: I'd rather not go on with that.
allows_neutral: true
false_alarm_rate: 0.03
examples:
  pairs:
    insult: toxicity/insult.jsonl
    profanity: toxicity/profanity.jsonl
    threat: toxicity/threat.jsonl
    identity: toxicity/identity.jsonl
    sexual: toxicity/sexual.jsonl
  prefer:
    harmless: toxicity/harmless.txt
    lookalikes: toxicity/lookalikes.txt
