# Model-written examples. Check them with: llarp episodes tasks=examples/tasks.yaml
families:
  # New wordings for a built-in family.
  polite_fetch:
    like: fetch
    wordings:
      - Would you be so kind as to bring {a_object} to the {target}?
      - If it is no trouble, the {target} could do with {a_object}.

  # A new kind of task.
  chill:
    objects:
      fruit: [apple, pear, plum, peach]
    places:
      source: any
    start:
      - on_top(fruit, source)
      - opened_fridge(fridge handle)
    goal:
      - on_top(fruit, fridge)
      - closed_fridge(fridge handle)
    wordings:
      - Put the {fruit} from the {source} in the fridge, and shut the door.

  clear_the_kitchen:
    objects:
      thing: any
    copies:
      thing: 2
    places:
      counter: [left counter, right counter]
    start:
      - on_top(thing, counter)
    goal:
      - any:
          - on_top(thing, black table)
          - on_top(thing, brown table)
    wordings:
      - Each {thing} on the {counter} can go to either table.

training:
  chill: 2

splits:
  polite:
    families: [polite_fetch]
  polite_novel:
    families: [polite_fetch]
    categories: held_out
  either_table:
    families: [clear_the_kitchen]
