"""The tensor maths of score, gate and steer."""
