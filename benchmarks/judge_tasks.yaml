# The family `move` with three objects and four surfaces, so that a run takes seconds. Model-written.
families:
  small_move:
    objects:
      thing: [apple, book, hammer]
    places:
      source: [sofa, sink, black table, TV stand]
      target: [sofa, sink, black table, TV stand]
    start:
      - on_top(thing, source)
    goal:
      - on_top(thing, target)
      - not_holding()
    wordings:
      - Move the {thing} from the {source} to the {target}.
      - Deliver {a_thing} to the {target} from the {source}.
training:
  {small_move: 1, move: 0, fetch: 0, take_off: 0, bring_two: 0, swap: 0, open_fridge: 0, close_fridge: 0, go_to: 0, find: 0}
splits:
  small_move: {families: [small_move], seen: true}
