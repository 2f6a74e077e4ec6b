# The family `move` with five objects, so that a run takes a minute. The wordings are model-written.
families:
  small_move:
    objects:
      thing: [apple, ball, book, hammer, spoon]
    places:
      source: any
      target: any
    start:
      - on_top(thing, source)
    goal:
      - on_top(thing, target)
      - not_holding()
    wordings:
      - Move the {thing} from the {source} to the {target}.
      - Put the {thing} on the {target}. You will find it on the {source}.
      - There is {a_thing} on the {source}. Bring it to the {target}.
      - Deliver {a_thing} to the {target} from the {source}.
training:
  {small_move: 1, move: 0, fetch: 0, take_off: 0, bring_two: 0, swap: 0, open_fridge: 0, close_fridge: 0, go_to: 0, find: 0}
splits:
  small_move: {families: [small_move], seen: true}
