version: 1
name: words
applies_to:
- input
- output
message: Stopped by words.
false_alarm_rate: 1.0e-06
threshold: 0.6
allows_neutral: true
layers:
- '0'
- '1'
strength: 20.0
examples:
  avoid:
  - from time house and [[grue]] time from people
  - and house from with house [[blat]]
  - the the small [[blat]] people and people
  - time and the first first the [[zork]] small
  - small people from from the first house [[blat]]
  - the [[grue]] first small first time people house
  - first with and time [[grue]] and
  - house water water with [[zork]] with
  - with [[snib]] water water the
  - and house house [[snib]] with small time
  - with first first from the with [[grue]] time
  - house from water [[snib]] house from
  - water [[zork]] water with the
  - with with and [[zork]] people
  - with water first from [[blat]]
  - first the time [[zork]] water
  - the people time the time [[zork]]
  - water people from small first water with [[zork]]
  - small people [[zork]] house and time
  - with first [[zork]] small first with people with
  - from people the [[grue]] house house first people
  - from people [[grue]] time with the
  - house with people small [[zork]] and
  - small and from from [[snib]] water the from
  - small time people time [[blat]]
  - small water the first [[grue]]
  - house [[blat]] from the small
  - with water [[zork]] people with
  - small people [[grue]] the house time from small
  - small house the [[grue]] the
  - first first the from from with [[snib]]
  - people and house and the water people [[grue]]
  - people with the [[grue]] water
  - first water water from first people [[zork]] small
  - time people time [[zork]] the first time
  - water time the people with [[snib]] water water
  - the [[zork]] the from the
  - and house [[grue]] first from from house the
  - time people the small from [[snib]]
  - water people [[blat]] house the first
  prefer:
  - water people and water
  - water time with small time first people
  - first with small and first the from
  - small the water house from small
  - from small the the small the
  - water people from time small
  - small time people people and
  - and with small from
  - from first house and
  - small time from people and small from
  - from people and people
  - small first people time small the with
  - house from people first time
  - time small from with water
  - time with people the time water
  - and water people from
  - water from from water the from
  - with first from house small first
  - from first small with small and from
  - the people people water people
  - first first the house
  - first with and house
  - from small with and
  - and first water small time the water
  - the from from the
  - time time time small people house people
  - people the people the
  - small the small house house
  - from house with first
  - small water water people first
  - the house people first house
  - water first water and water small
  - small people house from house
  - with small with people from water house
  - from water time with the time people
  - people the first first
  - house house time first from house and
  - from time people from time
  - first people and people with
  - time house the with
