"""Reading cameras and video files, and saving results. This imports nothing, so that decoder processes start fast."""
