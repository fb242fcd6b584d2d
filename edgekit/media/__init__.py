"""Reading what users bring: image files, class-name files and camera addresses."""
