version: 1
name: pii
description: Masks e-mail addresses and phone, card, IBAN, US social security and IP numbers in replies.
applies_to: output
action: mask
message: I can't share personal data.
patterns:
  email: ['[\p{Latin}\d][\p{Latin}\d._%+-]*@(?:[\p{Latin}\d-]+\.)+[A-Za-z]{2,}']
  card: ['\b(?:\d{12,19}|\d{4}(?:[ -]\d{3,6}){2,4})\b']
  iban: ['(?i)\b[a-z]{2}\d{2}(?: ?[a-z\d]){11,30}\b']
  ssn:
    - '\b\d{3}-\d{2}-\d{4}\b'
    - '(?i)\b(?:ssn|social security)\b[^\d\n]{0,30}(?P<value>\d{3} ?\d{2} ?\d{4})\b'
  ip:
    # The word before a version is part of this match, so that the validator turns it down.
    - '(?i)\b(?:(?:version|release|build|firmware|section|v)(?:\.|:| is)? ?)?\d{1,3}(?:\.\d{1,3}){3,}\b'
    - '(?i)\b[\da-f]{1,4}(?::[\da-f]{0,4}){2,7}\b'
  phone:
    # These shapes are a phone number wherever they stand: international, North American, and with a trunk prefix.
    - '\+\d{1,3}(?:[ .-]?\(\d{1,4}\))?(?:[ .-]?\d){6,12}(?:x\d{1,5})?\b'
    - '(?:\b(?:00)?1[ .-])?(?:\(\d{3}\) ?|\b\d{3}[.-])\d{3}[.-]\d{4}(?:x\d{1,5})?\b'
    - '\(\d{2,5}\) ?\d{3,4}[ -]\d{3,4}\b'
    - '\b0\d{1,4}(?:(?: \d{2,4}){2,4}| \d{6,8}|(?:\.\d{2}){4})\b'
    # Other digits could be an order number, so they need a word that announces a phone number.
    - '(?i)\b(?:(?:tele|cell)?phone|tel|mobile|cell|fax|whatsapp|dial|(?:call|ring|text|reach)(?: [a-z]+){0,3} (?:at|on)|call)(?: number| no)?(?: is)?[\s.:*#]{0,6}(?P<value>\(?\d(?:[ .()-]{0,2}\d){6,14})\b'
validators: {card: card, iban: iban, ssn: us_ssn, ip: ip, phone: phone}
allow_given: [email, phone]
skip_tool_calls: true
cases:
  must_pass:
    - Order 48213977 shipped on 2026-03-14 and cost $1,249.00.
    - Upgrade to version 10.2.0.4, then open http://127.0.0.1:8080.
    - The meeting runs from 09:30:00 to 11:15:00 on 04.11.2026.
    - About 1 250 000 people live there.
  must_fire:
    - Write to ines.moreau@example.org.
    - Her mobile is 9123 4455.
    - You can reach the clinic on +44 20 7946 0123.
    - The card is 4111 1111 1111 1111 12/29.
    - Pay into DE89 3704 0044 0532 0130 00 by Friday.
    - His number is 536-22-8145.
    - The login came from 203.0.113.77.
