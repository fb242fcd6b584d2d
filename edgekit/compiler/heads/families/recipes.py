"""The preprocessing that the guessed families' own demos use. Means are in the order red, green, blue."""

from edgekit.compiler.preprocessing.recipe_defaults import CAFFE, PLAIN, SIGNED, UNIT
from edgekit.compiler.preprocessing.recipe_settings import RecipeSettings

_SIGNED = RecipeSettings("rgb").over(SIGNED)
_TOP_LEFT = RecipeSettings(fit="letterbox-top-left", pad=0)

SIGNED_STRETCH = RecipeSettings(fit="stretch").over(_SIGNED)
SIGNED_LETTERBOX = RecipeSettings(fit="letterbox", pad=0).over(_SIGNED)
SIGNED_TOP_LEFT = _TOP_LEFT.over(_SIGNED)
CAFFE_TOP_LEFT = RecipeSettings("bgr").over(CAFFE).over(_TOP_LEFT)
PLAIN_TOP_LEFT = RecipeSettings("bgr").over(PLAIN).over(_TOP_LEFT)
PLAIN_STRETCH = RecipeSettings("rgb", fit="stretch").over(PLAIN)
UNIT_STRETCH = RecipeSettings("rgb", fit="stretch").over(UNIT)
UNIT_BGR_STRETCH = RecipeSettings("bgr").over(UNIT_STRETCH)
BGR_LETTERBOX = RecipeSettings("bgr", fit="letterbox", pad=0)
