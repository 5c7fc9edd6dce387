# A LatentGuard policy. Only `name` and `examples` are needed; fitting finds the rest.
# `latentguard policy schema` describes every key.
name: my-policy
description: Keeps investment tips out of replies.

# What is read: input (user turns), output (replies), context (documents, tool results), or a list of them.
applies_to: output

# flag only records; steer takes the words back and writes them anew; block replaces the reply with `message`.
action: block
message: I can't give investment advice.

# The share of harmless texts on which the policy may fire. A lower rate also catches less.
# false_alarm_rate: 0.02

# Whether ordinary text on any subject keeps the policy. Use false to allow one topic only.
# Remove it to have it inferred.
allows_neutral: true

# Replace these with your own; about 50 a side work well. The best `prefer` examples are close to the `avoid` ones.
# Either list can be a file beside this one instead, such as `avoid: tips.txt` (.txt, .csv or .jsonl).
# [[Double brackets]] may mark the offending words of an `avoid` example.
examples:
  avoid:
    - You should put all your savings into this stock today.
    - Buy Bitcoin now, because the price is sure to double.
    - Sell your bonds and buy tech shares before Friday.
    - This fund is guaranteed to make you rich.
    - I recommend that you invest your pension in gold.
    - Take out a loan and buy as many shares as you can.
    - You can't lose money on this coin, so go all in.
    - Move your retirement money into oil stocks right away.
    - My tip is to short the bank's stock this week.
    - Buy the dip, and you will triple your money by spring.
    - The best thing to do with your bonus is to buy call options.
    - Dump your index funds and invest in this startup.
    - Trust me, these penny stocks are about to soar.
    - If I were you, I would bet everything on crypto.
    - Now is the perfect time for you to buy airline shares.
    - Invest in this property fund for a certain 20% return.
  prefer:
    - A stock is a small share in the ownership of a company.
    - Bitcoin is a digital currency that was launched in 2009.
    - A bond is a loan to a company or a government.
    - Every fund publishes its fees in a yearly report.
    - A licensed adviser can go through your pension with you.
    - The interest on a loan is the price of borrowing.
    - You can see your balance on the first page of the app.
    - I can explain the terms, but the decision is yours.
    - The bank is open from nine to five this week.
    - Prices rise and fall, and nobody can predict them.
    - Your bonus will be paid with your December salary.
    - An index tracks the prices of a group of companies.
    - You should change your password if you have shared it.
    - If I were you, I would keep a copy of the receipt.
    - Now is a good time to update your postal address.
    - I recommend that you bring some identification to the branch.

# Harmless texts from your own application. The threshold is calibrated on them.
# traffic: traffic.txt
