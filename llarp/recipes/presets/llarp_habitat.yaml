# llarp trained in Habitat from the start, with deeper features of larger frames, for two cores
preset: llarp
world: habitat
policy:
  vision: timm/resnet18.a1_in1k:stage0+2+3
  image_size: 224
  patch_pixels: 16
  # It plays in the world that it has learned to see in.
  trust: false
