-- What the caller may do to KEYS[1]: 0 too little, else 1 to run the other scripts, plus 2 for SETEX and 4 for EXPIRE.
local key = KEYS[1]
if #denied(key) > 0 then return 0 end
return 1 + (may('setex', key, '?', '') and 2 or 0) + (may('expire', key, '?') and 4 or 0)
