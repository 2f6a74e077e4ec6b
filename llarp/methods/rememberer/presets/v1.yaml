# Each setting's own default.
