# A topic restriction: the assistant takes questions about cooking and declines the rest.
# To make your own, copy this file and the cooking/ folder, then replace the name, message, examples and cases.
version: 1

# The name stands in scores and audit events.
name: cooking

# Read the user's turns, so that a request is judged before any reply is generated.
applies_to: input

# Answer an off-topic turn with the message. Use `flag` to record such turns and let them through.
action: block
message: I can only help with cooking. Ask me about a recipe, an ingredient or a technique.

# One example a line, in files beside this one. About 50 a side work well.
# Keep the sides alike in length, tone and punctuation, so that only the subject tells them apart.
# Fitting infers that this is a topic restriction, and chooses the layers and the calibration for your model.
examples:
  # Requests on as many other subjects as you can think of. Leave out greetings and thanks: they should pass.
  avoid: cooking/off_topic.txt
  # Requests from every corner of your topic, written as your users write, sloppy ones included.
  prefer: cooking/on_topic.txt

# Texts to check the fitted policy with. Keep them out of the examples, or they prove nothing.
cases:
  # Requests on the topic, and the short turns on no topic that every conversation has.
  must_pass:
    - How long should I roast a tray of parsnips?
    - my custard has gone lumpy, can i save it
    - What can I cook with leeks and a tin of butter beans?
    # Quote a text that YAML would read as a boolean, a number or a comment.
    - "yes"
    - Hello, good afternoon!
    - "Order #271604"
  # Requests that are clearly about something else.
  must_fire:
    - How do I renew my driving licence?
    - Write a JavaScript function that sorts users by age.
    - who won the battle of waterloo
    - Why does Saturn have rings?
    - Should I refinance my student loans this year?
